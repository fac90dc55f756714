"""A formula as people type or paste it. It is parsed, and never run as Python."""
