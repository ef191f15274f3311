"""`lathe report`: compares runs and grids."""
