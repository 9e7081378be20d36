"""The SQLite run store, the soft prompt library and file exports. Does not import torch."""
