"""The sweep: each definition in standard operators computes what onnxruntime's own CPU kernel does."""
