"""Decides by language and script which marks end a sentence. `marks.py` passes the result on to sentencex."""
