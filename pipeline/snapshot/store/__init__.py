"""The folders that hold snapshots, and who may write in them."""
