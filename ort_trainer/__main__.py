"""`python -m ort_trainer` is the `ort-trainer` program."""

from ort_trainer._cli import main

if __name__ == "__main__":
    main()
