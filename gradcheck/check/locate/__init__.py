"""Finding the node or the operator at fault, at any depth of subgraph or function."""
