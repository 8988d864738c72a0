#!/bin/sh
# Compares FedAvg, FedAdam and FedProx on skewed Fashion-MNIST, with three seeds each.
#
#   examples/skewed_fashion.sh                   # writes figures/comparison.png
#   examples/skewed_fashion.sh --workers=gpu1:8000,gpu2:8000 --model=cnn
#
# Arguments go to tffrun-tune. --trials=3 leaves out the grid's last combination, which
# is FedProx with Adam.
set -e

tffrun-tune --oracle=grid --trials=3 --seeds=1,2,3 \
    --search=algorithm=choice:fedavg,fedprox --search=server_optimizer=choice:sgd,adam \
    --data=fashion_mnist --partition=dirichlet:0.1 --clients=100 --rounds=100 \
    --objective=eval_accuracy "$@" --out=runs/skewed
tffrun-compare runs/skewed --target=0.75 --out=figures
