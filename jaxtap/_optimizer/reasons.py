"""Why a weight has no gradient or no update. Each reason gives the cause, and then the way out."""

NOT_UPDATED = (
    "no optimizer of the step adds an update to this array as it is, since it is frozen or is computed from the stored "
    "weights; use `weight_adjoints`, or name the value with jaxtap.tap"
)
SEVERAL_UPDATES = "the step adds several updates to it after one call; name each with jaxtap.tap"
UNKNOWN_GRADIENT = "jaxtap cannot tell which of the optimizer's inputs is its gradient; name that with jaxtap.tap"
UNKNOWN_LAYOUT = "the optimizer has it in a layout that jaxtap cannot turn into the module's; name it with jaxtap.tap"
