"""The commands of Lathe that are written in Python."""
