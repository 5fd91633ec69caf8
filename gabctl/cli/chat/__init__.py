"""`gabctl chat`: the command, its slash commands and its terminal."""
