"""Runs a sweep. Try: python run.py -m seq_len=128,256,512"""

from orchestrator.cli import main

if __name__ == "__main__":
    main()
