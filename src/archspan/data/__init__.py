"""Files to samples. A sample is a pure function of the seed and its number, whatever the layout."""
