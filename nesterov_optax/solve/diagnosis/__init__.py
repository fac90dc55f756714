"""Examines a solve that ended in doubt, and reports one that failed."""
