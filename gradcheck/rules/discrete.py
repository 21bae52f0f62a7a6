"""Operators that have nothing to differentiate, and why."""

from gradcheck.protos import ML_DOMAIN
from gradcheck.rules import no_gradient, zero_gradient

no_gradient("And", "Not", "Or", "Xor", why="It works on booleans.")
no_gradient(
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN", "OptionalHasElement"),
    why="Its output is boolean.",
)
no_gradient(
    *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Pack", "Unpack"),
    *("ConvInteger", "MatMulInteger", "ImageDecoder"),
    why="It works on integers.",
)
no_gradient("QLinearConv", "QLinearMatMul", why="Its output is quantised to a few discrete levels.")
no_gradient("ArgMax", "ArgMin", "NonZero", why="Its output is indices.")
no_gradient(
    "NonMaxSuppression", why="Its output is indices. Gradients flow through the boxes gathered with them."
)
no_gradient("Shape", "Size", "SequenceLength", why="Its output is a size.")
no_gradient("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", why="It works on strings.")
no_gradient("TfIdfVectorizer", why="Its input is strings or integers.")
no_gradient("Constant", "SequenceEmpty", why="It has no input.")
no_gradient("ConstantOfShape", "EyeLike", why="Its output depends only on a shape.")
no_gradient("BlackmanWindow", "HammingWindow", "HannWindow", why="Its only input is a length.")
no_gradient("MelWeightMatrix", why="Its inputs only choose whole frequency bins.")
no_gradient(
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    why="Its output is random, and depends on no input's values.",
)
no_gradient("Bernoulli", "Multinomial", why="Its output is a discrete random draw.")

zero_gradient(
    *("Binarizer", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
    why="Constant between its thresholds.",
    domain=ML_DOMAIN,
)
no_gradient(
    "CategoryMapper", "LabelEncoder", "OneHotEncoder", why="It works on categories.", domain=ML_DOMAIN
)
no_gradient("CastMap", "DictVectorizer", why="Its input is a map.", domain=ML_DOMAIN)
no_gradient("ZipMap", why="Its output is maps. The scores behind it stand in for them.", domain=ML_DOMAIN)
