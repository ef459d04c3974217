"""Sorts the operations in autograd's graph by what they do, under the names of `graphs.kind_of`."""

# torch's losses, by what their mean divides by.
LOSSES_BY_TOTAL_WEIGHT = {"NllLoss", "NllLoss2D"}
LOSSES_BY_ELEMENTS = {
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss"),
    *("MultiMarginLoss", "MultilabelMarginLoss", "SmoothL1Loss", "SoftMarginLoss"),
}
LOSSES = LOSSES_BY_TOTAL_WEIGHT | LOSSES_BY_ELEMENTS

# Arithmetic on each element.
ADDING = {"Add", "Rsub", "Sub"}
LINEAR = ADDING | {"Clone", "Neg", "ToCopy"}
GUARDS = {"NanToNum", "Where"}  # against a mean over nothing
POINTWISE = LINEAR | {
    *("Abs", "Addcmul", "Div", "Lerp", "Mul", "Pow", "Reciprocal", "Rsqrt", "Sqrt"),
    *("Clamp", "ClampMax", "ClampMin", "MaskedFill", "Maximum", "Minimum", "Where"),
    *("Erf", "Exp", "Expm1", "Lgamma", "Log", "Log10", "Log1P", "Log2", "Xlogy"),
    *("Acos", "Asin", "Atan", "Atan2", "Cos", "Sin", "Tanh"),
    *("Elu", "Gelu", "Hardtanh", "LeakyRelu", "LogSigmoid", "Relu", "Sigmoid", "Silu", "Softplus"),
}
# One of these may make a mean of a sum.
MULTIPLYING = {"Addcdiv", "Addcmul", "Div", "Dot", "Lerp", "Mean", "Mul", "Mv"}

# Moving elements.
RESHAPING = {"Alias", "ReshapeAlias", "Squeeze", "Unsqueeze", "UnsafeView", "View"}
STACKING = {"Cat", "Stack"}
ARRANGING = RESHAPING | STACKING
PICKING = {"Select", "Unbind"}  # one entry, such as a sample of a batch
SPLITTING = {"Split", "SplitWithSizes"}
SELECTING = {"Index", "IndexSelect", "MaskedSelect"}  # any number of entries
TRANSPOSING = {"Permute", "T", "Transpose"}

# Combining elements.
SUMMING = {"Nansum", "Sum"}
REDUCING = LOSSES | {"LinalgVectorNorm", "Mean", "Sum"}
POOLING = REDUCING | PICKING | {"Amax", "Amin", "Logsumexp", "Max", "Min", "Prod"}
# These give a row for each row of their input, unless they pool those or their length differs.
KEEPING_ROWS = POINTWISE | RESHAPING | POOLING | SPLITTING
KEEPING_ROWS |= {"Addmm", "Expand", "Gather", "LogSoftmax", "Mm", "NativeLayerNorm", "Softmax"}
# What divides the input of one of these divides its result too.
KEEPING_DIVISORS = LINEAR | RESHAPING | SELECTING | {"Sum"}

# Putting scalar terms into a vector, and making one loss of that.
COLLECTING_TERMS = STACKING | {"CopySlices"}  # the last is for `terms[0] = ...`
ARRANGING_TERMS = ARRANGING | COLLECTING_TERMS | LINEAR | PICKING | SPLITTING
ARRANGING_TERMS |= {"AsStrided", "Expand", "Slice"}
JOINING_TERMS = ARRANGING_TERMS | {"Dot", "Mean", "Sum"}
