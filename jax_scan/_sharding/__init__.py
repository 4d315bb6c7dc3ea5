"""Work along an axis that is split among devices."""

# Importing these registers their lowerings.
from jax_scan._sharding import segments as segments
from jax_scan._sharding import select as select
from jax_scan._sharding import sort as sort
