"""One file for each family of ops: public function, checks, formula, primitives."""
