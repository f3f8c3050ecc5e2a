"""For notebook 02: a tensor labelled with the wrong GPU."""
