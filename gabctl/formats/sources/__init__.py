"""Where a model or a vocabulary comes from: a file, a folder, a run or the Hub."""
