"""Several sessions of one model behind one queue."""
