"""What each of the runtime's own actors can be asked, as abstract classes and their records.

A caller in any process imports the class from here, and never the actor that implements it. Start with
`_base.py`, and then `_directory.py`.
"""
