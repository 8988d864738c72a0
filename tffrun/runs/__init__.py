"""What a run stores, and how a folder of any format is opened."""
