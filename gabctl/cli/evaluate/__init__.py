"""`gabctl eval`: the command and its reports."""
