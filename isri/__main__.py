"""`python -m isri`."""

from isri.cli import main

main()
