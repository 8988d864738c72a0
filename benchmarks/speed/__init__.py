"""Times a round of FedAvg on tffrun and on the other ways to run one."""
