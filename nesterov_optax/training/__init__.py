"""The transformations that train networks, a file for each family."""
