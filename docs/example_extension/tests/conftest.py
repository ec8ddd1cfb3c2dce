import jax

jax.config.update("jax_num_cpu_devices", 4)  # so that check_op has meshes to try on a CPU
