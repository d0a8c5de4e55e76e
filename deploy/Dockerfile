# docker build -f deploy/Dockerfile -t taskzoo .
FROM python:3.12-slim AS build
COPY . /src
RUN python -m venv /opt/taskzoo && /opt/taskzoo/bin/pip install --no-cache-dir "/src[cpu,serve]"

FROM python:3.12-slim
COPY --from=build /opt/taskzoo /opt/taskzoo
RUN useradd --uid 10001 --create-home taskzoo
USER 10001
ENV PATH=/opt/taskzoo/bin:$PATH
EXPOSE 8080
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
ENTRYPOINT ["taskzoo", "serve", "--host", "0.0.0.0"]
