"""The data in `*args`: sparse matrices and tables, and the errors that name them."""
