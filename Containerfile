# docs/serving.md says how to build and run this. BASE needs Python 3.10 or later, with pip.
ARG BASE=python:3.12-slim
FROM ${BASE}
ARG EXTRAS=dicom

# Apptainer shows the host's home, whose own packages must not stand in for these.
ENV PYTHONNOUSERSITE=1
COPY . /tmp/ptrt
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "/tmp/ptrt[${EXTRAS}]" \
    && rm -r /tmp/ptrt \
    && ptrt --version

WORKDIR /data
CMD ["ptrt", "--help"]
