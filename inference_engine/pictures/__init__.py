"""From a picture to a tensor: decoding it, fitting it and normalising it."""
