# The workloads' image. With its own command, it is also each pod's sandbox.
FROM scratch
COPY . /
ENV PATH=/bin
CMD ["sleep", "2000000000"]
