"""Hyperparameter search, in which a trial is a training run, or one for each seed.

A chief owns KerasTuner's oracle and the search's folder. Tuners, each a process, ask
it for trials and train them on one pool of workers. `roles` puts the parts together.
"""
