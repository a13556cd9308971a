"""From the files named on the command line to examples: their format, and which columns count."""
