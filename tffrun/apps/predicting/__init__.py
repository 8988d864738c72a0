"""`tffrun-predict`: a run's model on new records."""
