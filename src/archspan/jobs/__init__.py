"""One file for each verb, and what they need to start ranks and keep a run folder."""
