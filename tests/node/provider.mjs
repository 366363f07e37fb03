// A real OpenID provider, for the tests in tests/on_call. Any password will do, and a login of
// `ana+ops+billing` is Ana, in those two groups.

import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import Provider from "oidc-provider";

const [issuer, consoleUrl, cert, key] = process.argv.slice(2);

const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "killcord",
      token_endpoint_auth_method: "none",
      grant_types: ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"],
      redirect_uris: [consoleUrl],
    },
  ],
  features: { deviceFlow: { enabled: true } },
  claims: { openid: ["sub"], email: ["email", "email_verified"], groups: ["groups"] },
  conformIdTokenClaims: false,
  findAccount(_, login) {
    const [name, ...groups] = login.split("+");
    const claims = { sub: login, email: `${name}@example.com`, email_verified: true, groups };
    return { accountId: login, claims: () => claims };
  },
});

const { hostname, port } = new URL(issuer);
const server = cert
  ? https.createServer({ cert: readFileSync(cert), key: readFileSync(key) }, provider.callback())
  : http.createServer(provider.callback());
server.listen(Number(port), hostname);
