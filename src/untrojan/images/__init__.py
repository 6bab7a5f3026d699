"""Folders, Parquet files and arrays as one image set."""
