//! The tower layer that every call and every message passes.

use std::{
    convert::Infallible,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::unfold};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Bytes, Frame, Incoming};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, body::Body, service::Routes};
use tower::{Layer, Service, ServiceExt};

use super::{
    Peer, Rule, Server,
    limits::{Account, Meter},
};
use crate::identity::Role;

/// Health and reflection, which any identity may call.
const OPEN: [&str; 3] = [
    "/grpc.health.v1.Health/",
    "/grpc.reflection.v1.ServerReflection/",
    "/grpc.reflection.v1alpha.ServerReflection/",
];

fn allows(rules: &[Rule], method: &str, role: Role) -> bool {
    let covers = |path: &str| method == path || path.ends_with('/') && method.starts_with(path);
    let rule = rules.iter().find(|(path, _)| covers(path));
    rule.map_or_else(
        || OPEN.into_iter().any(covers),
        |(_, roles)| roles.contains(&role),
    )
}

/// Ends a call, or all the calls of a connection, with a reason. The first reason stands.
#[derive(Clone, Default)]
pub(super) struct Ending(Arc<(OnceLock<Status>, CancellationToken, AtomicBool)>);

impl Ending {
    pub fn end(&self, status: Status) {
        let (reason, ended, _) = &*self.0;
        let _ = reason.set(status);
        ended.cancel();
    }

    /// Whether any call has started, which will be told the reason.
    pub fn was_heard(&self) -> bool {
        self.0.2.load(Ordering::Relaxed)
    }

    async fn reason(&self) -> Status {
        let (reason, ended, heard) = &*self.0;
        heard.store(true, Ordering::Relaxed);
        ended.cancelled().await;
        reason
            .get()
            .cloned()
            .unwrap_or_else(|| Status::cancelled("ended"))
    }
}

/// Guards the calls of one connection.
#[derive(Clone)]
pub(super) struct GuardLayer {
    pub server: Arc<Server>,
    pub peer: Peer,
    pub account: Arc<Account>,
    pub ending: Ending,
}

impl Layer<Routes> for GuardLayer {
    type Service = Guard;

    fn layer(&self, routes: Routes) -> Guard {
        Guard {
            connection: Arc::new(self.clone()),
            routes,
        }
    }
}

#[derive(Clone)]
pub(super) struct Guard {
    connection: Arc<GuardLayer>,
    routes: Routes,
}

impl Service<Request<Incoming>> for Guard {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let call = Call {
            connection: self.connection.clone(),
            ending: Ending::default(),
        };
        let routes = self.routes.clone();
        async move {
            let response = call
                .unless_ended(call.answer(request, routes))
                .await
                .flatten();
            Ok(response.unwrap_or_else(|status| call.counted(status).into_http()))
        }
        .boxed()
    }
}

#[derive(Clone)]
struct Call {
    connection: Arc<GuardLayer>,
    ending: Ending,
}

impl Call {
    async fn answer(
        &self,
        mut request: Request<Incoming>,
        routes: Routes,
    ) -> Result<Response<Body>, Status> {
        let GuardLayer {
            server,
            peer,
            account,
            ..
        } = &*self.connection;
        let permit = account.call()?;
        let method = request.uri().path();
        peer.check(
            |identity| allows(server.rules, method, identity.role()),
            || format!("call {method}"),
        )?;
        let meter = account.meter(method);
        request.extensions_mut().insert(peer.clone());
        let request = request.map(|body| self.clone().inbound(body, meter));
        let Ok(response) = routes.oneshot(request).await;
        Ok(response.map(|body| {
            if body.is_end_stream() {
                body
            } else {
                self.clone().outbound(body, permit)
            }
        }))
    }

    async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T, Status> {
        tokio::select! {
            biased;
            status = self.connection.ending.reason() => Err(status),
            status = self.ending.reason() => Err(status),
            result = work => Ok(result),
        }
    }

    fn inbound(self, body: Incoming, meter: Meter) -> Body {
        Body::new(StreamBody::new(
            unfold(Some((self, body, meter)), |state| async {
                let (call, mut body, mut meter) = state?;
                let frame = call.unless_ended(body.frame()).await.transpose()?;
                let frame =
                    frame.and_then(|frame| frame.map_err(|error| Status::from_error(error.into())));
                let frame = frame.and_then(|frame| {
                    let data = frame.data_ref().map_or(&[][..], Bytes::as_ref);
                    meter
                        .read(data, Instant::now())
                        .inspect_err(|refusal| call.ending.end(refusal.clone()))?;
                    Ok(frame)
                });
                let next = frame.is_ok().then_some((call, body, meter));
                Some((frame, next))
            })
            .fuse(),
        ))
    }

    fn outbound(self, body: Body, permit: OwnedSemaphorePermit) -> Body {
        Body::new(StreamBody::new(
            unfold(Some((self, body, permit)), |state| async {
                let (call, mut body, permit) = state?;
                match call.unless_ended(body.frame()).await {
                    Ok(frame) => {
                        let frame = frame?;
                        // A handler refuses a stream's messages in the trailers.
                        let trailers = frame.as_ref().ok().and_then(Frame::trailers_ref);
                        if let Some(status) = trailers.and_then(Status::from_header_map) {
                            call.counted(status);
                        }
                        Some((frame, Some((call, body, permit))))
                    }
                    Err(status) => {
                        let mut trailers = HeaderMap::new();
                        let added = call.counted(status).add_header(&mut trailers);
                        Some((added.map(|()| Frame::trailers(trailers)), None))
                    }
                }
            })
            .fuse(),
        ))
    }

    fn counted(&self, status: Status) -> Status {
        let code = status.code();
        if matches!(
            code,
            Code::PermissionDenied | Code::Unauthenticated | Code::ResourceExhausted
        ) {
            self.connection.server.count(&format!("{code:?}"));
            tracing::debug!(peer = %self.connection.peer, cause = status.message(), "refused a call");
        }
        status
    }
}
