import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

jax.config.update("jax_enable_x64", True)

ARM = """
<mujoco>
  <option timestep="0.005"/>
  <default>
    <joint axis="0 1 0" damping="0.5" range="-25 25"/>
    <geom type="capsule" size="0.03" fromto="0 0 0 0 0 -0.3" contype="0"/>
  </default>
  <worldbody>
    <body><joint name="shoulder"/><geom/>
      <body pos="0 0 -0.3"><joint name="elbow"/><geom/></body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""


def arms(steps):
    """Find torques that hold 64 arms near a pose. Joint limits bring in the solver's while loop."""
    model = mjx.put_model(mujoco.MjModel.from_xml_string(ARM))
    starts = jax.random.uniform(jax.random.key(0), (64, 2), minval=-0.4, maxval=0.4)

    def rollout(torques, start):
        def step(data, _):
            data = mjx.step(model, data.replace(ctrl=torques))
            return data, data.qpos

        return jax.lax.scan(step, mjx.make_data(model).replace(qpos=start), length=steps)[1]

    def loss(torques):
        return jnp.mean((jax.vmap(rollout, (None, 0))(torques, starts) - 0.3) ** 2)

    return loss, jnp.array([2.0, 1.0])
