"""`gabctl plot`: the command and its charts."""
