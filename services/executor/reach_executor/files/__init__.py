"""Files: their bytes in a folder or a bucket, and in SQL which tasks hold them."""
