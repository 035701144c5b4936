"""Whether a route computes the right thing: trial inputs, tolerances, and the check at load."""
