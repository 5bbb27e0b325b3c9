"""Hosted worlds: MiniGrid envs whose rules the compiled engine lacks, played by running their own class."""
