"""`python -m flexqp.learn.bundle FILE` trains the bundled policy from its recipe, and writes it to FILE."""

import sys

from flexqp.learn.pretraining.recipe import train_bundled_policy

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m flexqp.learn.bundle FILE")
    train_bundled_policy().save(sys.argv[1])
