"""Each primitive in plain XLA, for the calls and platforms that have no kernel."""
