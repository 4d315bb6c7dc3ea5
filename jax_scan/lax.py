"""Drop-ins for the functions of `jax.lax`, under the same names."""

from jax_scan._api.cumulative import cumlogsumexp, cummax, cummin
from jax_scan._api.cumulative import lax_cumprod as cumprod
from jax_scan._api.cumulative import lax_cumsum as cumsum

__all__ = ["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"]
