"""Measures a data set's columns, and turns raw records into what a model is given."""
