"""What every op shares: the native libraries, primitives, derivative rules and lowering."""
