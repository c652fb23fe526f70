"""What every format is written with: files and folders, the part that it returns, and the walk of a nested state."""
