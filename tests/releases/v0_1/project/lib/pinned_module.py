SOURCE = "from a module"
