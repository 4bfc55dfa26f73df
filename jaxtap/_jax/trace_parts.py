"""The classes of the objects through which a running trace holds its own tracers."""

# pyright: reportPrivateImportUsage=false

from jax._src.core import Trace, Tracer
from jax._src.interpreters.partial_eval import JaxprStackFrame, TracingEqn

TRACE_PARTS = (Trace, Tracer, JaxprStackFrame, TracingEqn)
