"""Virtual ranks: computing what V ranks would, in any number of processes up to V."""
