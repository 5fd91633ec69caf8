"""Users' files as documents and conversations."""
