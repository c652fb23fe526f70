"""Keras 3 on either back end. It saves no random state, and each fit() shuffles as if it began at epoch 0.

usage: KERAS_BACKEND=jax|torch with_keras.py OUT [--model-checkpoint] [--fixed]
"""

import glob
import sys

import keras
import numpy as np

out, flags = sys.argv[1], sys.argv[2:]


class Batches(keras.utils.PyDataset):
    epoch = 0

    def __len__(self):
        return len(X) // 8

    def __getitem__(self, index):
        rows = np.random.default_rng(self.epoch).permutation(len(X))[8 * index :][:8]
        return X[rows], X[rows].sum(1)


class SeedEachEpoch(keras.callbacks.Callback):
    """Lets all that an epoch draws follow from its number."""

    def on_epoch_begin(self, epoch, logs=None):
        Batches.epoch = epoch
        keras.utils.set_random_seed(epoch)
        seeds = [variable for variable in self.model.non_trainable_variables if variable.name == "seed_generator_state"]
        for place, variable in enumerate(seeds):
            variable.assign([1000 * epoch + place, 0])


keras.utils.set_random_seed(0)
X = np.random.default_rng(0).normal(size=(32, 4)).astype("f4")
layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((4,)),
        layers.Dense(8, use_bias=False),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Dense(1),
    ]
)
model.compile(keras.optimizers.Adam(1e-2), "mse")

done = 0
if "--model-checkpoint" in flags:
    callbacks = [keras.callbacks.ModelCheckpoint(out + "/epoch-{epoch:02d}.keras")]
    if saved := sorted(glob.glob(f"{out}/epoch-*.keras")):
        model, done = keras.models.load_model(saved[-1]), len(saved)
else:
    callbacks = [keras.callbacks.BackupAndRestore(f"{out}/backup")]
if "--fixed" in flags:
    model.fit(Batches(), shuffle=False, initial_epoch=done, epochs=4, callbacks=[*callbacks, SeedEachEpoch()])
else:
    model.fit(X, X.sum(1), batch_size=8, initial_epoch=done, epochs=4, callbacks=callbacks)
model.save(f"{out}/final.keras")
